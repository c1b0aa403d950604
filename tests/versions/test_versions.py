"""One awkward model, as each old library saved it in each of its containers. tools/save_versions.py makes them."""
