"""WebShop (Yao et al. 2022) without its server: search a product catalogue and buy what an instruction describes."""
