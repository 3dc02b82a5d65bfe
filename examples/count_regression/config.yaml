response: claims
likelihood: {family: poisson}
offset: log_exposure
predictor:
  fixed: "1 + age"
  effects:
    - name: overdispersion
      type: iid
      index: policy
      precision: {initial: 4, prior: {type: pc_precision, upper_sd: 1, alpha: 0.01}}
