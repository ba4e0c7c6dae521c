# Two machines with eight GPUs each. On each, with its own rank:
#   accelerate launch --config_file launch/accelerate-nodes.yaml --machine_rank 0 --main_process_ip FIRST \
#     -m trainer train CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
gpu_ids: all
