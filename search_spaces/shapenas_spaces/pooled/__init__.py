"""Image networks with view pooling, as in MVCNN (Su et al., 2015). They serve as baselines."""
