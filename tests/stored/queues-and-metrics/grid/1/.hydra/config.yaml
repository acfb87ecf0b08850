steps: 4
lr: 1.0e+30
