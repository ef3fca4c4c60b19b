//! Draws each write as a tick at the time that it began, coloured by its fate.

use std::time::Duration;

use rolecall_lab::power_cut::Outcome;

const SECONDS: std::ops::Range<f64> = -2.0..62.0;
const LEFT: f64 = 170.0;
const PIXELS_PER_SECOND: f64 = 11.0;
const ROW: usize = 28;
/// Colours that stay apart for colour-blind readers.
const FATES: [(&str, &str); 3] =
    [("acknowledged", "#b8c4cc"), ("held, then acknowledged", "#0072b2"), ("failed", "#d55e00")];

pub fn draw(panels: &[(&str, Vec<(&str, &Outcome)>)]) -> String {
    let x = |seconds: f64| LEFT + (seconds - SECONDS.start) * PIXELS_PER_SECOND;
    let text = |x: f64, y: usize, style: &str, text: &str| {
        format!("<text x='{x:.0}' y='{y}' {style}>{text}</text>\n")
    };
    let (mut body, mut y) = (String::new(), 0);
    for (title, rows) in panels {
        y += ROW;
        body += &text(10.0, y, "font-weight='bold'", title);
        for (name, outcome) in rows {
            y += ROW;
            body += &text(10.0, y, "", name);
            let mut paths = FATES.map(|_| String::new());
            for write in &outcome.ledger.writes {
                let (after, before) = (write.started - outcome.cut_at, outcome.cut_at - write.started);
                let seconds = after.as_secs_f64() - before.as_secs_f64();
                let was_held = write.ended - write.started > Duration::from_millis(300);
                if SECONDS.contains(&seconds) {
                    paths[if write.acknowledged { usize::from(was_held) } else { 2 }] +=
                        &format!("M{:.1} {}v20", x(seconds), y - 15);
                }
            }
            for (path, (_, colour)) in paths.iter().zip(FATES) {
                body += &format!("<path stroke='{colour}' stroke-width='1.3' d='{path}'/>\n");
            }
        }
        y += ROW;
        for second in (0..=60).step_by(10) {
            let label = if second == 0 { "power cut".into() } else { format!("{second} s") };
            body += &text(x(f64::from(second)), y - 5, "text-anchor='middle' fill='#555'", &label);
        }
    }
    y += ROW;
    for ((name, colour), left) in FATES.into_iter().zip([LEFT, LEFT + 140.0, LEFT + 340.0]) {
        body += &format!("<rect x='{left}' y='{}' width='12' height='12' fill='{colour}'/>\n", y - 11);
        body += &text(left + 18.0, y, "", name);
    }
    let (width, height) = (x(SECONDS.end) + 20.0, y + 15);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}
