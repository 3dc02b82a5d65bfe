schema_version: 1
data: {time: month, response: sales, panel: [store]}
model:
  fixed: "1 + promo"
  sigma: 0.5
  effects:
    - {name: store, type: iid, index: store, precision: 1.0}
    - {name: drift, type: rw1, index: month, precision: 20.0}
