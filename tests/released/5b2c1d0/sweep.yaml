data: {source: table.csv, target: kind}
ensemble: {size: 2}
train: {epochs: 30}
checkpoint: {every: 0, keep: 1}
tracking: {uri: none}
sweep:
  space: {objective.diversity: [0, 0.5, 1]}
  seeds: 1
  concurrency: 1
