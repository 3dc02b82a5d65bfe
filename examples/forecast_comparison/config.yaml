schema_version: 2
data:
  time: month
  response: sales
  panel: [store]
  covariates: {promo: {availability: known_future}}
model:
  fixed: "1 + promo"
  sigma: 1.0
  effects:
    - {name: store, type: iid, index: store}
    - {name: drift, type: rw1, index: month, precision: 20}
candidates:
  - name: full
  - name: no_promo
    overrides: {fixed: "1"}
inference:
  hyperparameters:
    optimize:
      sigma: {initial: 1.0, lower: 0.01, upper: 100.0}
evaluation:
  horizons: [1, 2]
  origins: {last: 6}
  window: {type: rolling, length: 15}
  max_abs_coverage_error: 0.3
