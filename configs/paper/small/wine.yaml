# The full wine recipe, at more values of the diversity weight.
data: {source: wine_quality}
ensemble: {size: 4, model: mlp, model_args: {hidden: [50], batch_norm: true, dropout: 0.4}}
objective: {diversity: 1, measure: tight, l2: 8e-4}
train: {epochs: 250, batch_size: 128, optimizer: sgd, lr: 0.025, warmup_epochs: 1, schedule: step}
sweep:
  space: {objective.diversity: [0, 0.25, 0.5, 0.75, 1]}
  seeds: 5
