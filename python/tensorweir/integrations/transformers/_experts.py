"""`ep_implementation="tensorweir"`, which importing this registers."""
