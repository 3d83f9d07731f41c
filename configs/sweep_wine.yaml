# Size, diversity and L2 on white wine: 18 points, 2 seeds each.
# The data is downloaded on first use; for a copy of your own, set data.source=FILE.
data: {source: wine_quality, target: quality, task: regression}
ensemble: {model: mlp, model_args: {hidden: [50]}}
train: {epochs: 100, batch_size: 128, optimizer: adam, lr: 5e-3}
sweep:
  space:
    ensemble.size: [2, 4, 8]
    objective.diversity: [0, 0.5, 1]
    objective.l2: [2e-4, 2e-3]
  seeds: 2
