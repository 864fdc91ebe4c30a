stages:
  lk: {share: 1.0, terms: {lk_hybrid: 1.0}, weighting: dpace}
