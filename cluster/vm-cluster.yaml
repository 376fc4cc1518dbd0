# Two AWS machines of four GPUs each, for Ray's VM launcher. They cost money until `ray down`.
#
#   pip install boto3
#   ray up cluster/vm-cluster.yaml              # also makes ~/.ray/auth_token, and sends it to the nodes
#   ray dashboard cluster/vm-cluster.yaml &     # forwards the Jobs address to this machine
#   orchestrator submit --address http://localhost:8265 sweep.yaml
#   ray down cluster/vm-cluster.yaml
#
# `submit` brings this package along, so the nodes need only its dependencies.
cluster_name: scaling-sweep
auth_mode: token
max_workers: 1

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a # One zone: a link between zones is slower, and paid for.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]

# Both kinds are alike, since a curve over unlike GPUs says little.
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: g5.12xlarge
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 256}
  worker:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config: *machine
head_node_type: head

setup_commands:
  - >-
    pip install 'ray[default,train,tune]==2.61.0' 'torch>=2.13' 'tensorflow[and-cuda]>=2.22' 'keras>=3.16'
    altair chardet filelock jinja2 'landlock>=1.0.0.dev5' numpy nvidia-ml-py openpyxl pandas pathspec pillow psutil
    pyarrow pydantic pyyaml requests rich scipy typer vl-convert-python wrapt

head_start_ray_commands:
  - ray stop
  - >-
    RAY_worker_niceness=0 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
