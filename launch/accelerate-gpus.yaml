# One process for each of this machine's eight GPUs:
#   accelerate launch --config_file launch/accelerate-gpus.yaml -m trainer train CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
gpu_ids: all
