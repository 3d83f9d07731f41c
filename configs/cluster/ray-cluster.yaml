# For Ray's cluster launcher: a small head on AWS, and up to four preemptible GPU nodes on demand.
# This file passes Ray's schema but has never been run. See docs/clusters.md.
# To look up the image, you and the head's IAM role need the permission ssm:GetParameters.
#
#   python -m build --wheel
#   ray up configs/cluster/ray-cluster.yaml
#   ray dashboard configs/cluster/ray-cluster.yaml     # forwards port 8265; leave it running
#   ensemblage submit --address http://127.0.0.1:8265 -- train data.source=cifar10 \
#       cluster.workers=4 cluster.device=cuda cluster.wait=1200 --out s3://BUCKET/cifar10
cluster_name: ensemblage
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray

head_node_type: head
available_node_types:
  # The head runs the driver and holds the data, so it is not preemptible.
  head:
    node_config:
      InstanceType: m6i.2xlarge
      # AWS's newest Ubuntu 24.04 with NVIDIA's driver and Docker. Ray's default has CUDA 11.2.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
    resources: {CPU: 0}
  gpu:
    min_workers: 0
    max_workers: 4
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
    resources: {}

# Installed for its dependencies: each job brings its own copy of Ensemblage.
# The token is the one that `ray get-auth-token --generate` makes.
file_mounts:
  ~/wheels: ./dist
  ~/.ray/auth_token: ~/.ray/auth_token
setup_commands:
  - pip install ~/wheels/ensemblage-*.whl

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
