# Wine Quality, MLP-50: independent members against P2B, at the paper's full recipe.
# The paper averages the loss over its 4 members and sums L2, so its rate of 0.1 and L2 of 2e-4
# are 0.025 and 8e-4 here.
data: {source: wine_quality}
ensemble: {size: 4, model: mlp, model_args: {hidden: [50], batch_norm: true, dropout: 0.4}}
objective: {diversity: 1, measure: tight, l2: 8e-4}
train: {epochs: 250, batch_size: 128, optimizer: sgd, lr: 0.025, warmup_epochs: 1, schedule: step}
sweep:
  space: {objective.diversity: [0, 1]}
  seeds: 5
