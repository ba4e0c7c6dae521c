# MegEngine's quantized training of ResNet-18. Published top-1: 69.80% in float, 69.81% in int8. Not reproduced here.
# Set data.source, and model.weights to the float run. The batch and rate are for 8 devices.
data: {image_size: 224, channels: 3, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
augment: {preset: imagenet}
model: {name: resnet18}
quantize: {mode: qat}
optim: {name: sgd, lr: 1.0e-3, momentum: 0.9, weight_decay: 1.0e-4}
schedule: {name: multistep, milestone_epochs: [6], gamma: 0.1}
train: {epochs: 12, batch_size: 256, micro_batch_size: 32, label_smoothing: 0.1}
