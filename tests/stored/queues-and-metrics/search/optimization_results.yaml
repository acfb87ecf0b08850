name: dist_search
best_params:
  +lr: 0.1966592179382538
best_value: 0.0003385232121217996
best_trial: 2
