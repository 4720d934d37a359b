# TurboQuant as published: TurboQuant_prod for keys and TurboQuant_mse for values, with nothing fitted.
method: published
key_bits: 3
key_signs: qjl
value_bits: 3
window: 0
pinned: 0
