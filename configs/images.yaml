# Eight heads on a ResNet-18 that was trained on ImageNet. Name your own images: data.source=FOLDER
data: {source: cifar10, image_size: 128, augment: []}
ensemble: {size: 8, backbone: "timm:resnet18.a1_in1k"}
