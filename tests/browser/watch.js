// Runs the open notebook, then keeps in `window.seen` what its kernel says and what its widget shows.
async () => {
  const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
  const seen = (window.seen = { faults: [], waiting: new Set(), mostWaiting: 0, delays: [], active: 0 });

  // What a callback prints or raises may reach no cell, so the messages themselves are read.
  let ran = false;
  kernel.anyMessage.connect((_, { msg: { header, parent_header, content }, direction }) => {
    const type = header.msg_type;
    if (direction === "send" && content.data?.method === "update") seen.waiting.add(header.msg_id);
    if (content.execution_state === "idle") seen.waiting.delete(parent_header.msg_id);
    if (type === "error") seen.faults.push(`${content.ename}: ${content.evalue}`);
    // JupyterLab asks a new kernel for its widgets, and one that has not imported ipywidgets yet complains.
    if (type === "stream" && !ran && content.text.startsWith("No such comm")) return;
    if (type === "stream" && (ran || content.name === "stderr")) seen.faults.push(content.text);
    if (type === "display_data" && ran) seen.faults.push("another output");
    seen.mostWaiting = Math.max(seen.mostWaiting, seen.waiting.size);
    seen.active = performance.now();
  });
  await jupyterapp.commands.execute("notebook:run-all-cells");
  ran = true;

  seen.follow = (image) => {
    let moved = 0;
    for (const type of ["keydown", "mouseup", "input"]) {
      addEventListener(type, (event) => (seen.active = moved = event.timeStamp), true);
    }
    image.addEventListener("load", () =>
      requestAnimationFrame(() => seen.delays.push((seen.active = performance.now()) - moved)),
    );
    image.addEventListener("error", () => seen.faults.push("a broken picture"));
    // Its height is that of the picture on the screen. `naturalHeight` is 0 while the next one loads.
    const everyFrame = () => {
      if (!image.isConnected) seen.faults.push("the image was replaced");
      else if (!image.clientHeight) seen.faults.push("the image was blank");
      else requestAnimationFrame(everyFrame);
    };
    everyFrame();
    seen.quiet = () => !seen.waiting.size && image.complete && performance.now() - seen.active > 150;
  };
};
