"""The conventional training loop: float32, eager, and a DataLoader over arrays in memory."""

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from shapenas_trainables.data.loaders import Batch
from shapenas_trainables.training.losses import compute_loss


class ShiftedDataset(Dataset):
    """Translates each image or grid by up to `max_shift` along each of its last `axis_count` axes."""

    def __init__(self, samples, labels, axis_count, max_shift):
        self.samples, self.labels, self.axis_count, self.max_shift = samples, labels, axis_count, max_shift

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample, max_shift = self.samples[index], self.max_shift
        if max_shift:
            size = sample.shape[-self.axis_count :]
            padded = np.pad(sample.reshape(-1, *size), [(0, 0)] + [(max_shift, max_shift)] * self.axis_count)
            starts = torch.randint(2 * max_shift + 1, (len(padded), self.axis_count)).numpy()
            crops = [
                image[tuple(map(slice, start, start + size))]
                for image, start in zip(padded, starts, strict=True)
            ]
            sample = np.stack(crops).reshape(sample.shape)
        return torch.from_numpy(sample), self.labels[index]


def compute_plain_loss(loss_terms, outputs, labels, label_smoothing):
    """Return the weighted sum of `loss_terms`, which may read only `outputs` and `labels`."""
    return compute_loss(loss_terms, outputs, Batch({}, labels, None, None), label_smoothing)[0]


def train_network(network, loss_terms, samples, config, device, full_scale):
    """Train `network` on `samples`, divided by `full_scale`, for as many steps as `config` gives shapenas."""
    step_count, use_gpu = config.compute_step_count(len(samples)), device.type == "cuda"
    sampler = RandomSampler(samples, num_samples=step_count * config.batch_size)
    # On a CPU, workers would only take cores from the network.
    loader = DataLoader(
        samples, config.batch_size, sampler=sampler, num_workers=4 * use_gpu, pin_memory=use_gpu
    )
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=config.weight_decay)
    network.train()
    for step, (inputs, labels) in enumerate(loader):
        optimizer.param_groups[0]["lr"] = config.compute_learning_rate((step + 0.5) / step_count)
        optimizer.zero_grad()
        outputs = network(inputs.to(device, non_blocking=True) / full_scale)
        labels = labels.to(device, non_blocking=True)
        compute_plain_loss(loss_terms, outputs, labels, config.label_smoothing).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), config.clip)
        optimizer.step()
