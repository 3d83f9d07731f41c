# A part of CIFAR-100 with the classic LeNet-5, on a short schedule.
data: {source: cifar100, limit: 8000, validation: 0.1, augment: [crop, flip]}
ensemble: {size: 4, model: lenet5}
objective: {diversity: 1, measure: tight, l2: 8e-4}
train: {epochs: 20, batch_size: 128, optimizer: sgd, lr: 0.025, warmup_epochs: 1, schedule: cosine}
sweep:
  space: {objective.diversity: [0, 1]}
  seeds: 2
