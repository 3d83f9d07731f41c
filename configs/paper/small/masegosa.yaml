# The Fashion-MNIST setting of Masegosa 2020. A standard normal prior is an L2 of 1/60,000.
data: {source: fashion_mnist, validation: 0, scaling: none}
ensemble: {size: 3, model: mlp, model_args: {hidden: [20], activation: tanh}}
objective: {diversity: 1, measure: tight, l2: 1.66667e-5}
train: {epochs: 100, batch_size: 100, optimizer: adam, lr: 1e-3, schedule: constant}
