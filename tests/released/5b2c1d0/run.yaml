data: {source: table.csv, target: kind}
ensemble: {size: 2}
train: {epochs: 6}
checkpoint: {every: 0, keep: 1}
tracking: {uri: none}
