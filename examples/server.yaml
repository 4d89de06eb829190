# kbench serve --config_file examples/server.yaml
num_cores: 2
num_workers: 2
endpoints:
  - task: text_generation
    model: hf:distilbert/distilgpt2
    batch_size: 4
    middlewares:
      - TimerMiddleware
  - task: image_classification
    model: hf:microsoft/resnet-50
    name: images
  - task: forward
    model: mlp
    name: mlp
    batch_size: 16
