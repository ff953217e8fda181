"""Sphinx's settings for `make docs`."""

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

import fmjax

project, release = "fmjax", fmjax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", f"fmjax {release}", False
html_math_renderer = "mathml"
myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
default_role = "literal"
autodoc_member_order, autodoc_typehints, autodoc_preserve_defaults = "bysource", "none", True
napoleon_use_ivar, napoleon_custom_sections = True, ["Returns"]  # which is prose, and not a type


def _as_mathml(writer, node) -> None:
    """Browsers typeset MathML themselves, so the site loads no script for its equations."""
    writer.body.append(tex2mathml(node.astext(), isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app) -> None:
    app.add_html_math_renderer("mathml", (_as_mathml, None), (_as_mathml, None))
