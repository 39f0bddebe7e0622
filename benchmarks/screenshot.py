"""Write docs/report.png, the quick start's screenshot of a CountNet report on the demo dataset.

It shows the report's summary and one map. It requires `chromium` on PATH and uses no network.

    python benchmarks/screenshot.py
"""

import shutil
import tempfile

from common import ROOT, create_parser
from playwright.sync_api import sync_playwright

import recbole_stgcan

OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
CROP_CSS = "section:not(:first-of-type, :has(.people)), section:first-of-type p:nth-of-type(n + 3) { display: none }"

if __name__ == "__main__":
    create_parser(__doc__, has_data_options=False).parse_args()
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        run = recbole_stgcan.train(
            "CountNet", "demo", data_path=directory, output=f"{directory}/run", protocol="future"
        )
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
        page = browser.new_page(viewport={"width": 1100, "height": 940}, offline=True)
        page.goto(recbole_stgcan.report(run.folder).as_uri())
        page.add_style_tag(content=CROP_CSS)
        page.screenshot(path=ROOT / "docs/report.png")
