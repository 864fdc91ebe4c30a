# The loss of the DFlash paper.
stages:
  ce: {share: 1.0, terms: {ce: 1.0}, weighting: decay}
