# Four small networks on scikit-learn's bundled digits, trained jointly on two Ray workers.
data: {source: digits}
ensemble: {size: 4, model: mlp, model_args: {hidden: [128]}}
train: {epochs: 40, batch_size: 64}
cluster: {workers: 2}
