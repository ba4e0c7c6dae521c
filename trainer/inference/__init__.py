"""Using a trained model. Nothing here loads Accelerate or DeepSpeed."""
