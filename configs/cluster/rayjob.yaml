# For KubeRay: starts a cluster, trains, and removes the cluster. This file has never been run.
# It needs an image with Ensemblage installed, an MLflow server, a bucket, and a Secret called
# object-store that holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. See docs/clusters.md.
#
#   kubectl apply -f configs/cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ensemblage-cifar10
spec:
  # --resume starts a run if there is none, so a retry after losing the head goes on from S3.
  entrypoint: >-
    ensemblage train data.source=cifar10 ensemble.size=4 ensemble.model=resnet20
    cluster.workers=4 cluster.device=cuda cluster.wait=1200
    --out s3://BUCKET/cifar10 --resume
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      MLFLOW_TRACKING_URI: http://mlflow:5000
      RAY_JOB_STOP_WAIT_TIME_S: "120"
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # Keeps workers off the head, which runs the driver.
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/ensemblage:latest
              envFrom:
                - secretRef: {name: object-store}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: REGISTRY/ensemblage:latest
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
