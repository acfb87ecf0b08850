steps: 6
lr: 0.01
