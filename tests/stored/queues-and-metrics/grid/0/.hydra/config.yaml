steps: 4
lr: 0.1
