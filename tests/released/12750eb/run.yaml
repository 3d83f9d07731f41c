data: {source: table.csv, target: kind, drop: [health, yield]}
ensemble: {model: tabular, model_args: {width: 4, depth: 1, thresholds: 4}, size: 2}
train: {epochs: 4, batch_size: 32, lr: 0.03, baselines: false}
checkpoint: {every: 0, keep: 1}
tracking: {uri: none}
