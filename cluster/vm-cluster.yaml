# Two AWS machines of four GPUs each, for Ray's VM launcher. They cost money until `ray down`.
#
#   pip install boto3 ray==2.61.0               # and set ImageId, below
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
      # With none, Ray takes Ubuntu 18.04, whose driver is too old. This prints one with a driver, Docker and the toolkit:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      ImageId: ami-SET-THIS
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 256}
  worker:
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config: *machine
head_node_type: head

# The dependencies and the `gpu` extra of pyproject.toml.
setup_commands:
  - >-
    pip install 'ray[default,train,tune]==2.61.0' 'keras>=3.9' 'tensorflow[and-cuda]>=2.20' 'torch>=2.7,<2.11'
    'altair>=5.5' 'chardet>=7.8' 'jinja2>=3.1' 'landlock>=1.0.0.dev5' 'libcst>=1.4' 'numpy>=1.26'
    'nvidia-ml-py>=12.535' 'openpyxl>=3.1' 'optuna>=4.0' 'pandas>=2.2' 'pathspec>=0.12' 'pillow>=10.4' 'psutil>=5.9'
    'pyarrow>=17.0' 'pydantic>=2.9' 'pyyaml>=6.0' 'requests>=2.33' 'rich>=13.9' 'scipy>=1.13' 'typer>=0.19'
    'vl-convert-python>=1.7' 'wrapt>=1.16'

head_start_ray_commands:
  - ray stop
  - >-
    RAY_worker_niceness=0 ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379
