seed: 0
data:
  source: table.csv
  source_args: {}
  target: health
  task: null
  validation: 0.15
  test: 0.15
  split_seed: 0
  group: null
  time: null
  weight: null
  unlabelled: null
  limit: null
  scaling: auto
  calendar: auto
  header: null
  skip_lines: null
  separator: null
  decimal: null
  encoding: null
  sheet: null
  missing: null
  drop:
  - kind
  - yield
  numeric: []
  categorical: []
  text: null
  use_columns: false
  image_size: null
  augment: null
  crop_padding: 2
  memory_gb: null
  loader_workers: null
  cache: null
ensemble:
  size: 2
  model: tabular
  model_args:
    width: 4
    depth: 1
    thresholds: 4
  weights: null
  backbone: null
  backbone_args: {}
  finetune: head
  lora_rank: 8
  lora_blocks: null
  lora_targets: null
  members: []
  trees:
  - lightgbm
  start_from: null
  init: different
  fuse: true
  folds: null
objective:
  diversity: 0.5
  loss: auto
  measure: tight
  unlabelled_diversity: null
  l2: 0.0
  class_weights: null
  label_smoothing: 0.0
train:
  epochs: 4
  batch_size: 32
  optimizer: adamw
  lr: 0.08
  momentum: 0.9
  weight_decay: 0.3
  schedule: linear
  warmup_epochs: 0.2
  milestones:
  - 0.3
  - 0.6
  - 0.8
  decay: 0.2
  clip: null
  patience: 2
  time_limit: null
  refit: false
  min_gain: 0.001
  precision: float32
  cudnn_benchmark: false
  compile: false
  baselines: false
  analysed_rows: null
cluster:
  workers: 0
  workers_per_member: 1
  address: null
  exchange: auto
  ports: null
  device: auto
  cpus_per_worker: null
  gpus_per_worker: null
  wait: 0.0
  timeout: 600.0
  restarts: 3
checkpoint:
  every: 60.0
  keep: 2
tracking:
  uri: none
  experiment: ensemblage
