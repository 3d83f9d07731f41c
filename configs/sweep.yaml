# Size against diversity on scikit-learn's bundled digits: 6 points, 3 seeds each.
data: {source: digits}
ensemble: {model: mlp, model_args: {hidden: [32]}}
train: {epochs: 30, batch_size: 64}
sweep:
  space:
    ensemble.size: [2, 8]
    objective.diversity: [0, 0.5, 1]
  seeds: 3
