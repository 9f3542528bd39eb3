// The pages work without this. It signs in from a link, and follows a job's progress.
const LOG_LINES = 12;

const signIn = document.querySelector("#sign-in");
if (signIn && location.hash.length > 20) {
  signIn.token.value = location.hash.slice(1); // A browser sends no server this part of a link.
  history.replaceState(null, "", location.pathname);
  signIn.submit();
}

for (const time of document.querySelectorAll("time")) {
  const style = { dateStyle: "medium", timeStyle: "short" };
  time.textContent = new Date(time.dateTime).toLocaleString([], style);
}

addEventListener("submit", (event) => {
  const { confirm: question } = event.target.dataset, button = event.submitter;
  if (question && !confirm(question)) return event.preventDefault();
  if (!button?.dataset.busy) return;
  const idle = button.textContent;
  Object.assign(button, { textContent: button.dataset.busy, disabled: true });
  addEventListener("pagehide", () => Object.assign(button, { textContent: idle, disabled: false }));
});

async function follow(box) {
  const [stage, bar, log] = box.children;
  try {
    const job = await (await fetch(box.dataset.job)).json();
    if (job.status !== box.dataset.status) return location.reload();
    if (job.progress) {
      stage.textContent = job.progress.stage;
      if (job.progress.total) bar.value = job.progress.done / job.progress.total;
      else bar.removeAttribute("value");
      const text = (await (await fetch(`${box.dataset.job}/log`)).text()).trim();
      log.textContent = text.split("\n").slice(-LOG_LINES).join("\n");
      log.hidden = !text;
    }
  } catch {
    stage.textContent = "The server cannot be reached. The job goes on when it is back.";
  }
  setTimeout(follow, 1000, box);
}
document.querySelectorAll("#progress").forEach(follow);
