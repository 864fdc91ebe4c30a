# TV trains badly from a cold start, so it follows LK. No switch point is published; 85% is our choice.
# At the full rate, TV harms a weak drafter. So LK cools down to a lower one, and TV goes on from there.
stages:
  lk: {share: 0.85, terms: {lk_hybrid: 1.0}, weighting: dpace}
  e2e_tv: {share: 0.15, terms: {e2e_tv: 1.0}, weighting: dpace, rate: 0.35, cooldown: 1.0}
