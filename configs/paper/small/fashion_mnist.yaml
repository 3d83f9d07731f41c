# Four small MLPs on Fashion-MNIST, with each measure of diversity.
data: {source: fashion_mnist, scaling: none}
ensemble: {size: 4, model: mlp, model_args: {hidden: [20], activation: tanh}}
objective: {l2: 2e-4}
train: {epochs: 25, batch_size: 100, optimizer: adam, lr: 2e-3}
sweep:
  space: {objective.diversity: [0, 0.5, 1], objective.measure: [variance, tight, gap]}
  seeds: 3
