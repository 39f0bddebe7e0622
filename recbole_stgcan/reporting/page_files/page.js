// Plotly draws a chart at its size on screen. A viewBox lets it scale to the printed page too.
function setViewBox(chart) {
  for (const svg of chart.querySelectorAll(".main-svg")) {
    svg.setAttribute("viewBox", `0 0 ${svg.getAttribute("width")} ${svg.getAttribute("height")}`);
  }
}

for (const chart of document.querySelectorAll(".chart")) {
  const figure = JSON.parse(chart.dataset.figure);
  Plotly.newPlot(chart, figure.data, figure.layout, {responsive: true, displayModeBar: false}).then(() => {
    setViewBox(chart);
    chart.on("plotly_afterplot", () => setViewBox(chart));
  });
}

// Touch screens hide scrollbars, so a table that overflows its container gets a visible hint.
const overflowObserver = new ResizeObserver(entries => {
  for (const {target} of entries) target.previousElementSibling.hidden = target.scrollWidth <= target.clientWidth;
});
for (const container of document.querySelectorAll(".scroll-container")) overflowObserver.observe(container);

for (const select of document.querySelectorAll(".user-selector select")) {
  const userMaps = select.parentElement.parentElement.querySelectorAll(".user-map");
  const showSelectedUser = () => {
    userMaps.forEach((userMap, index) => userMap.classList.toggle("unselected", index !== select.selectedIndex));
  };
  select.addEventListener("change", showSelectedUser);
  addEventListener("pageshow", showSelectedUser);  // The browser restores the selection after a reload.
}

for (const userMap of document.querySelectorAll(".user-map:has(.map)")) {
  const highlightVenue = event => {
    const label = event.target.closest("[data-label]")?.dataset.label;
    for (const element of userMap.querySelectorAll("[data-label]")) {
      element.classList.toggle("highlighted", element.dataset.label === label);
    }
    const title = userMap.querySelector(".marker.highlighted")?.getAttribute("aria-label");
    userMap.querySelector(".highlighted-title").textContent = title ?? "";
  };
  const focusMarkerRow = event => {
    const marker = event.target.closest(".marker");
    if (marker && (event.type === "click" || event.key === "Enter")) {
      userMap.querySelector(`tr[data-label="${marker.dataset.label}"]`).focus();
    }
  };
  for (const type of ["pointerover", "focusin"]) userMap.addEventListener(type, highlightVenue);
  for (const type of ["click", "keydown"]) userMap.addEventListener(type, focusMarkerRow);
}
