# All of CIFAR-10 with the classic LeNet-5, on a short schedule.
data: {source: cifar10, validation: 0.1, augment: [crop, flip]}
ensemble: {size: 4, model: lenet5}
objective: {diversity: 1, measure: tight, l2: 8e-4}
train: {epochs: 15, batch_size: 128, optimizer: sgd, lr: 0.025, warmup_epochs: 1, schedule: cosine}
sweep:
  space: {objective.diversity: [0, 0.5, 1]}
  seeds: 2
