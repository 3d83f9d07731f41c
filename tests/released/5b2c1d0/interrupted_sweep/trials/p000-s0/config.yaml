seed: 0
data:
  source: table.csv
  source_args: {}
  target: kind
  task: null
  validation: 0.15
  test: 0.15
  split_seed: 0
  group: null
  limit: null
  scaling: auto
  header: null
  skip_lines: null
  separator: null
  decimal: null
  encoding: null
  missing: null
  drop: []
  numeric: []
  categorical: []
  image_size: null
  augment: null
  crop_padding: 2
  memory_gb: null
  cache: null
ensemble:
  size: 2
  model: mlp
  model_args: {}
  weights: null
  members: []
  init: different
  fuse: true
objective:
  diversity: 0.0
  measure: tight
  l2: 0.0005
  class_weights: null
  label_smoothing: 0.0
train:
  epochs: 30
  batch_size: 128
  optimizer: adam
  lr: 0.005
  momentum: 0.9
  weight_decay: 0.0
  schedule: cosine
  warmup_epochs: 0.0
  milestones:
  - 0.3
  - 0.6
  - 0.8
  decay: 0.2
  clip: null
  patience: null
  precision: float32
  compile: false
cluster:
  workers: 0
  address: null
  exchange: parameter_server
  device: auto
  cpus_per_worker: 2
  gpus_per_worker: null
  wait: 0.0
  timeout: 600.0
  restarts: 3
checkpoint:
  every: 0.0
  keep: 1
tracking:
  uri: none
  experiment: ensemblage
