# FSDP2: each process holds its share of the weights, the gradients and the optimizer's state.
backend: {strategy: fsdp}
