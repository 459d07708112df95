# A study as a RayJob, on GPU workers that may be pre-empted. See docs/how-to/use-a-cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shapenas
spec:
  entrypoint: >-
    shapenas run /work/parts --out /work/runs/stability --preset full
    --cpus-per-trial 4 --gpus-per-trial 1 --storage s3://my-bucket/shapenas
  backoffLimit: 3  # Each retry creates a new cluster, where the same command resumes the study.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # The head runs the driver, and no trials.
      template:
        spec:
          securityContext:
            fsGroup: 1000  # The image's group. Without it, a new volume is writable only by root.
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: head
              image: my-registry/shapenas:0.1.0  # Built from the Dockerfile beside this file.
              env:
                - {name: SHAPENAS_CACHE, value: /work/cache}
              envFrom:
                - secretRef: {name: shapenas-s3}  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL
                - secretRef: {name: shapenas-servers, optional: true}  # SHAPENAS_OPTUNA_URL, MLFLOW_TRACKING_URI
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: work, mountPath: /work}
          volumes:
            - name: work
              persistentVolumeClaim: {claimName: shapenas-work}
    workerGroupSpecs:
      # Renders and voxelises the meshes, which never asks for a second node. It is removed once idle.
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: my-registry/shapenas:0.1.0
                envFrom:
                  - secretRef: {name: shapenas-s3}
                resources:
                  limits: {cpu: "16", memory: 32Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: my-registry/shapenas:0.1.0
                envFrom:
                  - secretRef: {name: shapenas-s3}
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
