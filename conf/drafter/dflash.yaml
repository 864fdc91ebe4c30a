kind: dflash
