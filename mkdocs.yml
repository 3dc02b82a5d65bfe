# `make site` gathers the pages in build/pages, and writes the site to build/site.
site_name: nestla
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
extra_css: [docs/site.css]
hooks: [docs/site_hooks.py]
theme:
  name: readthedocs
  highlightjs: false  # That would load a script from another site, so Pygments colours the code.
  sticky_navigation: false
markdown_extensions:
  - codehilite: {noclasses: true, guess_lang: false, nobackground: true}
  - toc: {permalink: true}
validation: {anchors: warn}
not_in_nav: examples/*/README.md
nav:
  - Home: README.md
  - docs/tutorial.md
  - docs/recipes.md
  - examples/README.md
  - docs/coming-from.md
  - Models:
      - docs/formulas.md
      - docs/smooths.md
      - docs/families.md
      - docs/dependent.md
      - docs/time.md
      - docs/space.md
      - docs/survival.md
      - docs/joint.md
      - docs/classes.md
  - Results:
      - docs/questions.md
      - docs/intervals.md
      - docs/effects.md
      - docs/checking.md
  - Bayesian inference:
      - docs/integration.md
      - docs/priors.md
      - docs/sampling.md
  - Interfaces:
      - docs/data.md
      - docs/saving.md
      - docs/command-line.md
      - docs/documents.md
      - docs/declarative.md
      - docs/spark.md
      - docs/scikit-learn.md
      - docs/extending.md
  - Evidence:
      - docs/accuracy.md
      - docs/speed.md
      - docs/limits.md
      - docs/methods.md
  - Reference:
      - docs/api.md
      - docs/file-format.md
      - docs/architecture.md
      - CHANGELOG.md
