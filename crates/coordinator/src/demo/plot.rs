//! Plots accuracy or error against bytes, as SVG.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use reticent_lab::comparison::Trial;

use super::summary::Metric;

/// Okabe and Ito's colours, which stay distinct for colour-blind readers, followed by four more.
const COLOURS: [u32; 12] = [
    0xD55E00, 0xE69F00, 0x0072B2, 0x56B4E9, 0xCC79A7, 0x000000, 0x009E73, 0x888888, 0x882255,
    0x999933, 0x332288, 0x44AA99,
];
const FONT: &str = "sans-serif";

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Renders a live and a test panel, each with one line per variant through its budgets.
pub fn render_svg(trials: &[Trial]) -> Result<String> {
    let panels: [(&str, Metric); 2] = match trials[0].runs[0].live_mae {
        Some(_) => [
            ("Mean error of the live predictions", |run| run.live_mae),
            ("Mean error on the test rows", |run| run.test_mae),
        ],
        None => [
            ("Accuracy of the live predictions, %", |run| Some(100.0 * run.live_accuracy?)),
            ("Accuracy on the test rows, %", |run| Some(100.0 * run.test_accuracy?)),
        ],
    };
    let lines = Vec::from_iter(trials.chunk_by(|a, b| a.variant.name == b.variant.name));
    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (1080, 400)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let (charts, legend) = canvas.split_horizontally(900);
    for (area, (title, metric)) in charts.split_evenly((1, 2)).iter().zip(panels) {
        draw_panel(area, title, metric, &lines)?;
    }
    for (index, line) in lines.iter().enumerate() {
        let y = 60 + 24 * index as i32;
        legend.draw(&Circle::new((10, y + 5), 5, get_colour(index).filled()))?;
        legend.draw(&Text::new(line[0].variant.name.as_str(), (22, y), (FONT, 16)))?;
    }
    canvas.present()?;
    drop((canvas, charts, legend));
    Ok(svg)
}

fn get_colour(line: usize) -> RGBColor {
    let [_, red, green, blue] = COLOURS[line % COLOURS.len()].to_be_bytes();
    RGBColor(red, green, blue)
}

fn draw_panel(area: &Area, title: &str, metric: Metric, lines: &[&[Trial]]) -> Result<()> {
    let get_point =
        |trial: &Trial| Some((trial.compute_mean_bytes() / 1e6, trial.compute_mean(metric)?));
    let lines =
        Vec::from_iter(lines.iter().map(|line| Vec::from_iter(line.iter().filter_map(get_point))));
    let compute_range = |coordinate: fn(&(f64, f64)) -> f64| {
        let values = lines.iter().flatten().map(coordinate);
        values.clone().reduce(f64::min).zip(values.reduce(f64::max))
    };
    let (Some((left, right)), Some((low, high))) =
        (compute_range(|point| point.0), compute_range(|point| point.1))
    else {
        return Ok(());
    };
    let margin = ((high - low) * 0.06).max(high.abs() * 1e-3).max(1e-9);
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 19))
        .margin(12)
        .x_label_area_size(44)
        .y_label_area_size(44)
        .build_cartesian_2d((left / 1.4..right * 1.4).log_scale(), low - margin..high + margin)?;
    chart
        .configure_mesh()
        .x_desc("megabytes, both directions")
        .x_label_formatter(&|megabytes| format!("{}", *megabytes as f32))
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .label_style((FONT, 15))
        .y_labels(8)
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.08))
        .draw()?;
    for (index, points) in lines.into_iter().enumerate().rev() {
        let style = get_colour(index).filled().stroke_width(2);
        chart.draw_series(LineSeries::new(points, style).point_size(4))?;
    }
    Ok(())
}
