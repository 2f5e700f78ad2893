"""Builds the manual as a site: ``make docs``."""

import sys

import vmapinfo

project, release = "vmapinfo", vmapinfo.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", f"vmapinfo {release}"
html_show_copyright = html_copy_source = False
html_static_path, html_css_files = ["_static"], ["wide.css"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "inherited-members": "tuple,BaseException,Callback"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_mock_imports = ["benchmarl"]  # it needs an older TorchRL

# For the sake of pickles, classes name the public module. Their fields' docstrings are at home.
for name in vmapinfo.__all__:
    if isinstance(value := getattr(vmapinfo, name), type):
        value.__module__ = sys.modules[f"vmapinfo.{vmapinfo._HOMES[name]}"].__name__
