// Draws the selected participant from the JSON that audit/participant_viewer.py embeds in the page.
(() => {
  const getById = (id) => document.getElementById(id);
  const data = JSON.parse(getById("viewer-data").textContent);
  const viewer = getById("viewer");
  const plots = getById("viewer-drawing");
  const select = getById("viewer-question");
  const [TOP, BOTTOM, WIDTH, MARGIN] = [26, 158, 250, 56];
  let participantIndex = data.first;

  function appendSvg(tag, attributes, text = "") {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    (tag === "svg" ? plots : plots.lastChild).append(element);
  }

  function computeTicks(low, high, minStep = 0) {
    const power = 10 ** Math.floor(Math.log10((high - low) / 5));
    const step = Math.max(minStep, power * [1, 2, 5, 10].find((n) => (high - low) / (n * power) <= 5));
    const firstIndex = Math.ceil(low / step);
    const length = Math.floor(high / step) - firstIndex + 1;
    return Array.from({ length }, (_, index) => (firstIndex + index) * step);
  }

  // Draws a panel's axes, and returns the scales from data coordinates to SVG coordinates.
  function drawPanel(title, xLabel, yLabel, xRange, yRange, xTicks, yTicks) {
    appendSvg("svg", { viewBox: `0 0 ${WIDTH} ${BOTTOM + 40}` });
    const [left, right] = [MARGIN, WIDTH - 10];
    const x = (value) => left + ((right - left) * (value - xRange[0])) / (xRange[1] - xRange[0]);
    const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - yRange[0])) / (yRange[1] - yRange[0]);
    const formatTick = (value) => String(Number(value.toPrecision(3)));
    appendSvg("path", { class: "axis", d: `M${left},${TOP}V${BOTTOM}H${right}` });
    appendSvg("text", { x: left, y: TOP - 8, class: "title" }, title);
    appendSvg("text", { x: (left + right) / 2, y: BOTTOM + 34, class: "middle" }, xLabel);
    const yLabelTransform = `translate(${left - 42},${(TOP + BOTTOM) / 2}) rotate(-90)`;
    appendSvg("text", { transform: yLabelTransform, class: "middle" }, yLabel);
    for (const tick of xTicks) {
      appendSvg("path", { class: "axis", d: `M${x(tick)},${BOTTOM}v4` });
      appendSvg("text", { x: x(tick), y: BOTTOM + 17, class: "middle" }, formatTick(tick));
    }
    for (const tick of yTicks) {
      appendSvg("path", { class: "axis", d: `M${left},${y(tick)}h-4` });
      appendSvg("text", { x: left - 7, y: y(tick) + 4, class: "end" }, formatTick(tick));
    }
    return [x, y];
  }

  function drawForecasts(participant, run) {
    const dayCount = data.days[participantIndex];
    const range = [participant.least - 5, participant.least + 131].map((level) => level * participant.unit);
    const [x, y] = drawPanel(
      run ? `Re-run ${run}` : "The trial",
      "Day in the study", "Forecast advantage",
      [0, dayCount + 1], range, computeTicks(0, dayCount + 1, 1), computeTicks(...range),
    );
    const markerPaths = { low: "", high: "" };
    Array.from(atob(participant.runs[run]), (char) => char.charCodeAt(0)).forEach((code, index) => {
      if (!code) return;
      // Bits 0 to 6 hold the forecast level, with 0 for missing; bit 7 holds the indicator z.
      const forecast = ((code & 127) - 1 + participant.least) * participant.unit;
      const move = `M${x(1 + (index * data.step) / data.slots).toFixed(1)},${y(forecast).toFixed(1)}`;
      if (code & 128) markerPaths.high += `${move}m0,-2.4l2.2,4h-4.4z`;
      else markerPaths.low += `${move}h0`;
    });
    for (const [className, d] of Object.entries(markerPaths)) appendSvg("path", { class: className, d });
    appendSvg("path", { class: "axis", d: `M${x(0)},${y(0)}H${x(dayCount + 1)}` });
  }

  function drawScores(participant) {
    const [low, high] = [data.edges[0], data.edges.at(-1)];
    const [maxCount, margin] = [Math.max(1, ...participant.null), 0.04 * (high - low)];
    const [x, y] = drawPanel(
      "Scores in the re-runs", "Score", "Re-runs",
      [low - margin, high + margin], [0, 1.06 * maxCount], [low, 0.5, high], computeTicks(0, maxCount, 1),
    );
    const steps = participant.null.map((count, bin) => `V${y(count)}H${x(data.edges[bin + 1])}`);
    appendSvg("path", { class: "null", d: `M${x(low)},${BOTTOM}${steps.join("")}V${BOTTOM}z` });
    const drawVerticalLine = (className, score) =>
      appendSvg("path", { class: className, d: `M${x(score)},${TOP}V${BOTTOM}` });
    drawVerticalLine("cut", 0.5 - data.delta);
    drawVerticalLine("cut", 0.5 + data.delta);
    drawVerticalLine("observed", participant.score);
  }

  function renderViewer() {
    const question = data.questions[select.selectedIndex];
    const participant = question.people[participantIndex];
    getById("viewer-id").textContent = data.ids[participantIndex];
    getById("viewer-asked").textContent = question.name;
    getById("viewer-text").textContent = participant.text;
    plots.replaceChildren();
    participant.runs.forEach((_, run) => drawForecasts(participant, run));
    if (participant.score !== null) drawScores(participant);
    getById("viewer-sides").hidden = !question.state;
    getById("viewer-state").textContent = question.state;
    history.replaceState({ participantIndex, questionIndex: select.selectedIndex }, "");
    for (const row of rows)
      row.classList.toggle("open", Number(row.dataset.participantIndex) === participantIndex);
  }

  // Each table holds a group of questions: two participant columns, then data.columns per question.
  const rows = viewer.parentElement.querySelectorAll("tbody tr");
  viewer.parentElement.querySelectorAll("tbody").forEach((body, groupIndex) => {
    const offset = data.groups.slice(0, groupIndex).reduce((sum, size) => sum + size, 0);
    Array.from(body.rows).forEach((row, index) => {
      const button = Object.assign(document.createElement("button"), { type: "button" });
      button.textContent = data.ids[index];
      row.cells[0].replaceChildren(button);
      row.dataset.participantIndex = index;
    });
    body.addEventListener("click", (event) => {
      const cell = event.target.closest("td");
      if (!cell) return;
      participantIndex = Number(cell.parentElement.dataset.participantIndex);
      // A click on a participant column selects the question by which the table is sorted.
      const sortedHeader = body.parentElement.querySelector("th[aria-sort]");
      const column = cell.cellIndex >= 2 ? cell.cellIndex : (sortedHeader?.cellIndex ?? 0);
      const isInGroup =
        select.selectedIndex >= offset && select.selectedIndex < offset + data.groups[groupIndex];
      if (column >= 2) select.selectedIndex = offset + Math.floor((column - 2) / data.columns);
      else if (!isInGroup) select.selectedIndex = offset;
      renderViewer();
      viewer.scrollIntoView({ block: "nearest" });
    });
  });
  for (const question of data.questions) select.add(new Option(question.name));
  select.addEventListener("change", renderViewer);
  viewer.hidden = false;
  const savedState = history.state ?? { participantIndex, questionIndex: 0 };
  if (data.questions[savedState.questionIndex]?.people[savedState.participantIndex]) {
    [participantIndex, select.selectedIndex] = [savedState.participantIndex, savedState.questionIndex];
  }
  renderViewer();
  // A browser may restore the select element's previous value after this script has run.
  addEventListener("pageshow", renderViewer);
})();
