# MegEngine's quantized training of MobileNetV2. Published top-1: 72.81% in float, 71.23% in int8. Not reproduced here.
# Set data.source, and model.weights to the float run. The batch and rate are for 8 devices.
data: {image_size: 224, channels: 3, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
augment: {preset: imagenet, color_jitter: 0.4}
model: {name: mobilenet_v2}
quantize: {mode: qat}
optim: {name: sgd, lr: 0.0125, momentum: 0.9, weight_decay: 4.0e-5, decay_bias_and_norm: false}
schedule: {name: linear}
train: {epochs: 30, batch_size: 512, micro_batch_size: 64, label_smoothing: 0.1}
