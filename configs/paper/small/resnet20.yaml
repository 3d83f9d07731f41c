# A few epochs of ResNet-20 on a part of CIFAR-10.
data: {source: cifar10, limit: 1000, validation: 0.02, augment: [crop, flip]}
ensemble: {size: 4, model: resnet20}
objective: {diversity: 1, measure: tight, l2: 8e-4}
train: {epochs: 3, batch_size: 32, optimizer: sgd, lr: 0.025, warmup_epochs: 1, schedule: cosine}
sweep:
  space: {objective.diversity: [0, 1]}
  seeds: 2
