kind: dflash2
