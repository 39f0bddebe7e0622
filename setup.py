from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
SERVING_LINES = (ROOT / "requirements-serving.txt").read_text(encoding="utf-8").splitlines()
SERVING_REQUIREMENTS = [line.partition("#")[0].strip() for line in SERVING_LINES if not line.startswith("#")]

setup(
    name="recbole-stgcan",
    version="0.6.0",
    description="Next-POI recommendation for RecBole: STGCAN, its baselines, and one fair harness.",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.14",
    # The two top-level directories ship inside the package, where a user's own dataset_prep.py cannot shadow them.
    packages=[*find_packages(include=["recbole_stgcan*"]), "recbole_stgcan.dataset_prep", "recbole_stgcan.properties"],
    package_dir={
        "recbole_stgcan": "recbole_stgcan",
        "recbole_stgcan.dataset_prep": "dataset_prep",
        "recbole_stgcan.properties": "properties",
    },
    package_data={
        "recbole_stgcan": ["py.typed"],
        "recbole_stgcan.properties": ["*.yaml", "*/*.yaml", "model/*.safetensors"],
        "recbole_stgcan.reporting": ["page_files/*"],
    },
    entry_points={"console_scripts": ["stgcan = recbole_stgcan.cli.main:main"]},
    install_requires=[
        *SERVING_REQUIREMENTS,
        "recbole==1.2.0",  # 1.2.1 caps Ray at 2.6.3, which fails at import; and we hook this release's private methods
        "kmeans-pytorch>=0.3",  # RecBole imports this and psutil without declaring them
        "psutil>=7.2",
        "ray[tune]>=2.61,<2.62",  # what keeps Ray on loopback rests on its internals: trace a newer one first
        "torch>=2.16",
        "scipy>=1.18",
        "optuna>=5.1",
        "jinja2>=3.1",
        "plotly>=7.3",
    ],
    extras_require={
        "dev": [
            "build",
            "httpx",
            "hypothesis",
            "import-linter",
            "mypy",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools>=70.1",  # the test of the wheel builds it offline
            "types-PyYAML",
            "types-requests",
            "types-tabulate",
        ]
    },
)
