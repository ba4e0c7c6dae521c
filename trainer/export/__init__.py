"""A trained model as an ONNX or torch.export file, in float or int8."""
